"""The numeric check. It knows nothing about passes: it sees a model before and a model after."""
