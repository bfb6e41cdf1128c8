"""Invalid input raises an error that names the cause and the remedy, and changes nothing."""

import numpy as np
import pytest
from scipy import sparse

import umifit as uf
from umifit_testing.calls import assert_call_fails_atomically
from umifit_testing.support import make_adata, make_small_adata, to_dense

FIT_FUNCTIONS = [uf.tl.fit_poisson, uf.tl.fit_nb, uf.tl.fit_zinb, uf.tl.fit_telegraph]


@pytest.mark.parametrize("matrix_type", [np.array, sparse.csr_matrix])
def test_the_suggested_rounding_code_restores_the_counts(matrix_type):
    adata = make_small_adata()
    adata.X = matrix_type(to_dense(adata.X) + 0.2 * (to_dense(adata.X) == 3))
    with pytest.raises(ValueError, match="round them") as error:
        uf.tl.fit_nb(adata)
    exec(str(error.value).partition("round them: ")[2].rstrip("."), {"adata": adata, "np": np})
    np.testing.assert_array_equal(to_dense(adata.X), to_dense(make_small_adata().X))


@pytest.mark.parametrize("dispersion", ["genes", -1, np.nan, True, None])
def test_an_invalid_dispersion_is_rejected(dispersion):
    assert_call_fails_atomically("tl.fit_nb", make_small_adata(), "dispersion", dispersion=dispersion)


def test_indices_outside_the_matrix_do_not_reach_a_kernel():
    adata = make_small_adata()
    adata.X.indices[-1] = 10**6
    assert_call_fails_atomically("tl.fit_nb", adata, "corrupt")
    adata.obs["size_factors"] = 1.0
    assert_call_fails_atomically("tl.fit_nb", adata, "corrupt", mask_var=np.arange(24) > 0)


@pytest.mark.parametrize("fit_model", FIT_FUNCTIONS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 12), (2, 1)])
def test_one_cell_or_one_gene_gives_a_result(fit_model, shape):
    adata = make_adata(np.full(shape, 3))
    model = fit_model.__name__.removeprefix("fit_")
    fit_model(adata, size_factors=None)
    uf.tl.diagnose(adata, model)
    np.testing.assert_allclose(adata.var[f"{model}_mean"], 3)
    np.testing.assert_allclose(adata.var[f"{model}_residual_variance"], 0, atol=1e-12)
