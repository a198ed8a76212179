"""SOAP's Kronecker factors."""
