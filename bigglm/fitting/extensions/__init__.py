"""Optional model features, one per module. A plain fit uses none of them."""
