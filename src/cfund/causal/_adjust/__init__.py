"""`adjust`: the back-door formula on discrete confounders, with no model."""
