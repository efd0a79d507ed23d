"""The driver on 50,000 JPEG files of 224x224 and 20 cells: its time to plan and resume, and its throughput.

Workers do no attacking. They return random rows in the messages that a GPU would send.
"""

import argparse
import functools
import importlib
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

CELL_COUNT = 20
CLASS_COUNT = 1000
IMAGE_BYTES = 3 * 224 * 224
# An assumption for 10 steps on a ResNet-50. It converts the driver's throughput to a cluster size.
GPU_ROWS_PER_SECOND = 700
# The chunk of an 80 GB GPU, and its shard of 30 s.
CHUNK_ROW_COUNT = 890
SHARD_ROW_COUNT = 30 * GPU_ROWS_PER_SECOND
# The driver does not read a part that a worker has staged, so these bytes per image stand in for 150 GB of files.
STAGED_IMAGE_BYTES = 2500
# Without shared storage, images have their full size, so this run attacks only a fraction of them.
UNSHARED_IMAGE_FRACTION = 0.02
CONFIG = f"""
data: {{source: data, allow_chance: true}}
models:
  source: torchvision.models:resnet18
  victim: {{factory: torchvision.models:resnet18, mean: 0.5}}
sources: [source]
victims: [victim]
attacks:
  - {{name: pgd, steps: 10, epsilon: {[level / 255 for level in range(1, CELL_COUNT + 1)]}}}
"""


def write_dataset(directory, image_count):
    """Write smooth random images, which have about the file size of photographs."""
    contents = []
    for pixels in np.random.default_rng(0).integers(256, size=(100, 56, 56, 3), dtype=np.uint8):
        stream = io.BytesIO()
        Image.fromarray(pixels).resize((224, 224)).save(stream, "jpeg")
        contents.append(stream.getvalue())
    (directory / "data/images").mkdir(parents=True)
    for index in range(image_count):
        (directory / f"data/images/{index}.jpg").write_bytes(contents[index % len(contents)])
    lines = [f"{index}.jpg,{index % CLASS_COUNT}" for index in range(image_count)]
    (directory / "data/labels.csv").write_text("\n".join(["file,label", *lines]))
    (directory / "sweep.yaml").write_text(CONFIG)


def create_random_tables(task, rows):
    """Return the `examples` and `verdicts` of the range `rows` of `task`."""
    import pyarrow as pa
    import torch

    from analysis.storage.schema import TABLE_SCHEMAS
    from sweep.workers.attack_task import _create_examples_table

    row_count = rows.stop - rows.start
    generator = np.random.default_rng()
    flags = generator.random(row_count) < 0.5
    result = SimpleNamespace(
        **{name: torch.rand(row_count) for name in ("clean_margin", "margin", "c", "l0", "l1", "l2", "linf")},
        **dict.fromkeys(("forward_passes", "backward_passes"), torch.full([row_count], 10)),
        gradient_vanished=torch.zeros(row_count, dtype=torch.bool),
        status=np.where(flags, "success", "failed").tolist(),
        stage=[None] * row_count,
        precision=["float16"] * row_count,
    )
    clean_batch = task.clean_batch.select_rows(rows)
    targets = torch.tensor(task.targets[rows])
    examples = _create_examples_table(task, rows, clean_batch, result, targets, ~task.stores_image[rows])
    columns = {
        "example_id": examples["example_id"],
        **dict.fromkeys(("white_box", "fooled", "hit_target"), flags),
        **dict.fromkeys(("clean_prediction", "prediction"), examples["label"]),
        "counted": np.ones(row_count, bool),
        "margin": generator.random(row_count),
        "error": np.zeros(row_count, bool),
    }
    verdicts = [
        pa.table(columns | {"victim": [victim.name] * row_count}, TABLE_SCHEMAS["verdicts"]) for victim in task.victims
    ]
    return {"examples": examples, "verdicts": pa.concat_tables(verdicts)}


def run_stub_task(task, fetch_shared_value, send_message, is_shared):
    """Send the results of `task` without calling a model."""
    import pyarrow as pa

    from analysis.storage.schema import TABLE_SCHEMAS
    from sweep.storage.staging import StagingArea
    from sweep.workers.messages import TaskResult

    staging_area = task.staging_area if is_shared else StagingArea(task.staging_area.location)
    image_bytes = STAGED_IMAGE_BYTES if is_shared else IMAGE_BYTES
    row_count = len(task.targets)
    for start in range(0, row_count, CHUNK_ROW_COUNT):
        rows = slice(start, min(start + CHUNK_ROW_COUNT, row_count))
        tables = create_random_tables(task, rows)
        parts = []
        # A chunk of full-size images fills two parts.
        for example_ids in np.array_split(tables["examples"]["example_id"].to_numpy(), 2):
            pixel_shape = (len(example_ids), image_bytes)
            columns = {
                "example_id": example_ids,
                "shape": [[image_bytes]] * len(example_ids),
                "dtype": ["uint8"] * len(example_ids),
                "pixels": list(map(bytes, np.random.default_rng().integers(256, size=pixel_shape, dtype=np.uint8))),
            }
            parts += staging_area.encode_parts("images", pa.table(columns, TABLE_SCHEMAS["images"]))
        predictions = task.clean_batch.select_rows(rows).predictions
        send_message(TaskResult(tables, "stub", rows.stop / row_count, parts, predictions, elapsed_seconds=1.0))


def measure_throughput(image_count, is_shared):
    """Run the sweep with stub workers, and print the rows per second of the driver's CPU time."""
    import sweep.api
    from sweep.console.output import suppress_output
    from sweep.execution import sweep_driver

    attack_rows = sweep_driver._Round.attack_rows
    if not is_shared:
        image_count = max(int(UNSHARED_IMAGE_FRACTION * image_count), 100)

    def time_attack_rows(current_round, executor, *arguments):
        # Starting Ray is not part of the throughput.
        executor._connect()
        importlib.import_module("clusters.tune.runner")
        start_cpu_time = time.process_time()
        result_writer = attack_rows(current_round, executor, *arguments)
        current_round.output_writer.flush()
        rows_per_second = image_count * CELL_COUNT / (time.process_time() - start_cpu_time)
        print(
            f"Driver {'with' if is_shared else 'without'} shared storage: {rows_per_second:,.0f} rows, or"
            f" {rows_per_second * IMAGE_BYTES / 1e6:,.0f} MB of images, per CPU second;"
            f" {rows_per_second / GPU_ROWS_PER_SECOND:.0f} GPUs at {GPU_ROWS_PER_SECOND} rows per second"
        )
        return result_writer

    sweep_driver._Round.attack_rows = time_attack_rows
    sweep_driver.run_attack_task = functools.partial(run_stub_task, is_shared=is_shared)
    sweep_driver.should_workers_read_images = lambda plan, resources: is_shared
    # The stub workers write far less than the attack would.
    sweep.api.check_disk_space = lambda plan, training_plan: None
    overrides = [f"data.count={image_count}", f"resources.shard_size={SHARD_ROW_COUNT if is_shared else 2000}"]
    with suppress_output():
        sweep.run("sweep.yaml", [*overrides, f"output={'shared' if is_shared else 'unshared'}"])


def measure_process(label, directory, *arguments):
    """Run Python with `arguments` in `directory`, and print its duration and peak memory, and its first line."""
    environment = os.environ | {
        "XDG_CACHE_HOME": str(directory / "cache"),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, env=environment, stdout=subprocess.PIPE
    ) as child:
        first_line = child.stdout.read().decode().partition("\n")[0]
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{label} failed with the wait status {status}")
    print(
        f"{label}: {time.perf_counter() - start_time:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} CPU s),"
        f" largest process {usage.ru_maxrss / 1e6:.2f} GB. {first_line}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=50_000, help="the number of images; the default needs 25 GB")
    parser.add_argument("--storage", choices=["shared", "unshared"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.storage:
        measure_throughput(options.images, is_shared=options.storage == "shared")
        return
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_dataset(directory, options.images)
        run_command = ["-m", "sweep", "run", "sweep.yaml", "output=shared"]
        plan_command = [*run_command, "--dry-run", "--calibration-seconds=0"]
        stub_command = ["-m", __spec__.name, f"--images={options.images}"]
        measure_process("Planning for the first time", directory, *plan_command)
        measure_process("Planning again", directory, *plan_command)
        measure_process("Running with stub workers", directory, *stub_command, "--storage=shared")
        measure_process("Resuming the complete sweep", directory, *run_command)
        measure_process("Planning one more cell", directory, *plan_command, "attacks.0.epsilon=0.1")
        measure_process("Running a fraction with stub workers", directory, *stub_command, "--storage=unshared")


if __name__ == "__main__":
    main()
