"""Logger callbacks in a sweep that Ray Tune runs."""

import ipaddress

from tests.event_files import check_logged_rates
from tests.integration.processes import DriverProcess, find_running_processes


def test_cells_are_logged_and_ray_stays_private_although_the_callback_imports_it_first(project):
    project.config |= {"callbacks": ["tensorboard"], "attacks": [{"name": "ifgm", "epsilon": [0.1, 0.3]}]}
    driver = DriverProcess(project.directory, "run", project.save_config(), "resources.shard_size=7")
    driver.monitor()
    assert driver.process.returncode == 0, driver.read_log()
    check_logged_rates(project.output, row_count=10)
    addresses = list(map(ipaddress.ip_address, driver.socket_addresses))
    assert addresses
    assert all(address.is_loopback for address in addresses)
    assert find_running_processes(driver.descendants) == []
