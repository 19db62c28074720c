"""`plt.show()` in a worker shows the picture in a notebook."""

import os
from jupyter_client.manager import KernelManager

kernel = KernelManager(transport="ipc", ip=os.path.abspath("k"), connection_file="k.json")
kernel.start_kernel()
client, messages = kernel.client(), []
try:
    client.wait_for_ready(60)
    cell = "import coexist, matplotlib.pyplot as plt\ndef draw(): plt.plot([1, 2]); plt.show()\ncoexist.launch(draw);"
    client.execute_interactive(cell, output_hook=messages.append, timeout=60)
finally:
    kernel.shutdown_kernel(now=True)
assert any("image/png" in each["content"].get("data", {}) for each in messages)
