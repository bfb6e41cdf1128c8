"""Differential expression between pseudobulk or bulk samples."""
