"""Write three hospitals' tables, and later patients', from scikit-learn's breast cancer data.

That is Breast Cancer Wisconsin (Diagnostic), by Wolberg, Street and Mangasarian.
"""

from pathlib import Path

from sklearn.datasets import load_breast_cancer

source = load_breast_cancer(as_frame=True)
table = source.data.iloc[:, :10].assign(label=source.target_names[source.target])
table = table.sample(frac=1, random_state=0)
for name, rows in {"north": table[:200], "south": table[200:360], "east": table[360:400]}.items():
    Path("hospitals", name).mkdir(parents=True, exist_ok=True)
    rows.to_csv(f"hospitals/{name}/samples.csv", index=False)
table[400:].to_csv("later-patients.csv", index=False)
