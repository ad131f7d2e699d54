"""PyTorch modules as models, native or compiled. Import it late, as it imports PyTorch."""
