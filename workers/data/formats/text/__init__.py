"""CSV and other delimited text, as people and spreadsheets save them."""
