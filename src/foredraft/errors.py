import importlib.util


class InputError(ValueError):
    """Something that the user can correct. The message names the cause and the remedy."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Checks for an optional dependency before the work that needs it begins."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise InputError(
            f'{purpose} needs {" and ".join(missing)}; run `pip install ".[{extra}]"` in foredraft\'s folder'
        )
