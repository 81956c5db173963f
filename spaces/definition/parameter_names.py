"""The names of a space's parameters. Stored runs and Optuna's dashboard hold them."""

PRECISION_PARAMETER = "precision"
RESOLUTION_PARAMETER = "resolution"


def get_family_parameter(group: str) -> str:
    return f"{group}.family"


def get_option_parameter(group: str, family: str, option: str) -> str:
    return f"{group}.{family}.{option}"


def get_width_parameter(group: str) -> str:
    return f"{group}.width"


def get_argument_parameter(argument: str) -> str:
    """Return the name for an argument of the model, in a search over architectures."""
    return f"model.{argument}"
