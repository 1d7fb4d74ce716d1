"""Write the report files that the options ask for."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path

from onnxfix._files.save import require_writable, save_text
from onnxfix._pipeline.options import Options
from onnxfix._report.record import Record
from onnxfix._support.errors import InputError
from onnxfix._support.wording import install_command


def require_possible(options: Options) -> None:
    if options.report:
        require_writable(Path(options.report))
    if options.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError(f"--tensorboard needs the package tensorboard: {install_command('tensorboard')}")


def write(record: Record, options: Options) -> None:
    if options.report and (path := Path(options.report)).suffix.lower() == ".json":
        save_text(path, json.dumps(record.to_dict(), indent=2) + "\n")
    elif options.report:
        from onnxfix._report.page import page

        save_text(Path(options.report), page(record.to_dict()))
    if options.tensorboard and record.result:
        from onnxfix._report.tensorboard import write_graphs

        write_graphs(Path(options.tensorboard), {"before": record.loaded, "after": record.result})
