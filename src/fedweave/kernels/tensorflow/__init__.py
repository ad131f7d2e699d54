"""TensorFlow functions as kernels. Each module imports TensorFlow, so import it late."""
