"""Any count matrix as a stream of validated tiles, read in threads or by Dask workers.

A *chunk* is a rectangle of the stored matrix that has not been read. A *tile* is the selected part of one, read,
compressed and validated. A *batch* is the consecutive chunks of one task. The *major* axis of a compressed matrix is
the one that `indptr` indexes (cells for CSR, genes for CSC), and the *minor* axis is the one in `indices`.
"""
