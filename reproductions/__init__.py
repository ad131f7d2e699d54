"""Published results, reproduced with Fedweave's public interface."""
