"""A model's sizes, from its header alone."""
