"""The pages for forking, following and comparing experiments."""
