"""Read TensorBoard event files, and compare them with the rates that `analysis` reports."""

import struct

import numpy as np
from tensorboardX.proto.event_pb2 import Event

import analysis


def read_scalars(directory):
    """Return the (step, value) pairs of each tag in the event files of `directory`."""
    scalars = {}
    for path in directory.glob("events.out.tfevents.*"):
        content = path.read_bytes()
        while content:
            # A record is its length, a checksum, an event, and another checksum.
            (length,) = struct.unpack_from("<Q", content)
            event = Event.FromString(content[12 : 12 + length])
            content = content[16 + length :]
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    scalars.setdefault(value.tag.removeprefix("ray/tune/"), []).append((event.step, value.simple_value))
    return scalars


def check_logged_rates(output, row_count):
    """Assert that each cell has one directory, whose last events are at step `row_count` and have its rates."""
    rates = analysis.load(output).rates()
    assert len(list((output / "callback-logs").iterdir())) == rates["cell_id"].nunique()
    for row in rates.to_dict("records"):
        (directory,) = (output / "callback-logs").glob(f"*_{row['cell_id'][:12]}")
        scalars = read_scalars(directory)
        for name in ("success_rate", "success_low", "success_high", "counted"):
            assert scalars[f"{name}/{row['victim']}"][-1] == (row_count, np.float32(row[name]))
