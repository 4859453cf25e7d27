"""A PyTorch module behind the model seam. Every file but `statistics.py` imports PyTorch."""
