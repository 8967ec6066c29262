import pytest
from hypothesis import HealthCheck, settings
from support import Arrays

# The same examples in every run.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", params=["numpy-cpu", "torch-cpu", "torch-cuda", "cupy-cuda"])
def arrays(request):
    return Arrays(request.param)
