"""Importing, serializing and identifying the code of user models and attacks."""
