import pytest
from serving import harness, models


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server for all tests that change nothing in it."""
    folder = tmp_path_factory.mktemp("served")
    for version in (1, 2):
        models.install(models.plus(version), folder / "plus" / str(version))
    both = 'model_version_policy { all {} } version_labels { key: "stable" value: 1 }'
    config = folder / "models.config"
    config.write_text(
        models.config(
            toolbox=models.toolbox(), echo=models.echo(), frozen=models.frozen(), plus=(folder / "plus", both)
        )
    )
    with harness.serve("--config", config, "--cors", "--max-request-mb=8") as running:
        yield running
        assert "unexpected" not in running.log
