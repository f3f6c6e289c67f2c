"""Steps as users write them, each beside what an expert makes of it by hand."""
