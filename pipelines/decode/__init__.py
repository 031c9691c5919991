"""Reading and decoding images."""
