"""The column names and `.uns` keys that the fluctuation analysis reads and writes."""

MUTANTS_COLUMN = "mutants"
ASSAY_COLUMN = "assay"
CULTURE_COLUMN = "culture"
PLATING_COLUMN = "plating"
FINAL_CELLS_COLUMN = "final_cells"
CENSOR_AT_COLUMN = "censor_at"
AGENT_COLUMN = "agent"  # in the results for an AnnData: the name of the variable, which is a selective agent

# The default keys in `.uns`.
FLUCTUATION_FIT_KEY = "fit_fluctuation"
MUTATION_TEST_KEY = "differential_mutation"
VAR_PREFIX_BY_KEY = {FLUCTUATION_FIT_KEY: "fluctuation"}  # of the columns in `.var`; any other key is its own prefix
