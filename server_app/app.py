"""Settings in, a strategy started."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from server_app.catalogue import configure

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    configure(context.run_config).start(grid)
