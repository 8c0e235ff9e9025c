import pytest

from anytune.recipe.files import make_recipe, plain_values


@pytest.fixture
def resolve(tmp_path):
    """Every key of the recipe that a file's text, its edits and flags give."""

    def resolve(text, *edits, **flags):
        (tmp_path / "theirs.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return plain_values(make_recipe(tmp_path / "theirs.yaml", flags, edits))

    return resolve
