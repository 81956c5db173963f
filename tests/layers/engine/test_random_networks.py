import pytest

from tests.random_networks import check_case


@pytest.mark.parametrize("seed", range(40))
def test_random_network_matches_torch_without_out_of_bounds_access(seed):
    assert check_case(seed)
