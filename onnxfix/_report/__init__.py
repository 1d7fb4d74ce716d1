"""What a run did, as JSON, as text, as a web page and for TensorBoard."""
