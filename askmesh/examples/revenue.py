"""Totals the revenue of each region in the CSV files under /in, and saves the table in /out."""

from pathlib import Path

import pandas as pd

sales = pd.concat(pd.read_csv(path) for path in sorted(Path("/in").rglob("*.csv")))
sales["revenue"] = sales["units"] * sales["price"]
totals = sales.groupby("region")[["units", "revenue"]].sum()
totals.to_csv("/out/revenue.csv")
print(totals)
