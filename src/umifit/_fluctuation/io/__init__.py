"""The input of culture tables, and the assembly and storage of fluctuation results."""
