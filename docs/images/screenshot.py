"""Make report.png, the README's screenshot: `python docs/images/screenshot.py`. Needs Chromium."""

import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "tests"))
from browser import chromium, prefer  # noqa: E402

SCRIPT = HERE.parent / "examples" / "train_classifier.py"

with tempfile.TemporaryDirectory() as folder:

    def precaudit(*words, status=0):
        assert subprocess.run([sys.executable, "-m", "precaudit", *words], cwd=folder).returncode == status

    precaudit("run", "-q", "-o", "a.precaudit", "--steps", "1", SCRIPT)
    precaudit("run", "-q", "-o", "b.precaudit", "--steps", "1", SCRIPT, "--bf16", "--fast-gelu")
    precaudit("compare", "a.precaudit", "b.precaudit", "-o", "report.html", status=1)
    with chromium() as page:
        prefer(page, "light")
        page.get(Path(folder, "report.html").as_uri())
        height = page.execute_script("return document.querySelector('figure').getBoundingClientRect().bottom")
        size = {"width": 1120, "height": round(height) + 20, "deviceScaleFactor": 1.5, "mobile": False}
        page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        page.save_screenshot(HERE / "report.png")
