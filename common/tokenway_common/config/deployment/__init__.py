"""Deployment files, which name the models behind one router."""
