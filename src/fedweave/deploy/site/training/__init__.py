"""A built-in model's survey and training, as a standard request at a site."""
