"""The example studies. They are installed as `search.studies`, for `search init`."""
