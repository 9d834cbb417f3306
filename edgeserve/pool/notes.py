"""What `peers` and `doctor` point out about a pool."""

from typing import Any


def peer_notes(report: dict[str, Any]) -> list[str]:
    notes = [report["notice"]] if report["notice"] else []
    for peer in report["peers"]:
        if peer["same_engine"] is False:
            notes.append(f"{peer['name']} has another engine, so it shares no compute: install one version on both.")
        if peer["disputed"]:
            notes.append(f"Some members have forgotten {peer['name']}: forget it here too, unless you trust it.")
        if peer["refuses"]:
            notes.append(f"{peer['name']} has forgotten this node, or not heard of it yet: if that lasts, join again.")
    return notes
