"""The models that only score the checks. Do not study their failures, and do not tune anything on them."""
