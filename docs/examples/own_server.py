"""A plain Flower ServerApp that starts a fedsift strategy."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from strategies import Sift

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    result = Sift(context.run_config).start(grid)
    for round, scores in result.evaluate_metrics_clientapp.items():
        print(f"After {round} rounds, accuracy is {scores['accuracy']}")
