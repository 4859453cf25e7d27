"""CSV and its kin, as people and spreadsheets save them."""
