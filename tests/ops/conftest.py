import re

import pytest


@pytest.fixture(autouse=True)
def only_kernels_that_exist(request):
    if "[gpu" in request.node.name and re.search("window|ball|kernel_point|pooling|neighbour_max", request.node.nodeid):
        pytest.skip("this op has no GPU kernel")
