"""`tapefleet status`."""

from typing import Any

import typer

from workers.cli import options


def status(run: options.Run, as_json: options.Json = False) -> None:
    """Show a run's progress, its live processes and its recoveries."""
    from workers.runs.directory import RunDirectory, to_json
    from workers.runs.history import check_history

    directory = RunDirectory(run)
    settings, info = directory.settings(), directory.current_status()
    info["checkpoints"] = directory.checkpoint_steps()
    saved = max(info["checkpoints"], default=0)
    if saved > info["step"] and "result" not in info:  # status.json is written once a second
        info |= {"step": saved, "loss": None}
    check_history(directory, max(info.get("result", {}).get("steps", 0), saved))
    typer.echo(to_json(info) if as_json else "\n".join(_lines(info, "simulated" in settings)))
    if not as_json and info["state"] in ("killed", "stopped", "failed"):
        typer.echo(directory.how_to_resume(settings))


def _lines(info: dict[str, Any], is_simulated: bool) -> list[str]:
    from workers.runs.history import format_metrics

    unit = "simulated s" if is_simulated else "s"
    head = f"{info['state']}: step {info['step']:,} of {info['steps']:,}"
    if info.get("loss") is not None:
        head += f", loss {info['loss']:.4g}, after {info['seconds']:,.1f} {unit}"
    lines = [head, *([info["error"]] if "error" in info else [])]
    if result := info.get("result"):
        lines.append(f"fingerprint {result['fingerprint']}")
        if result["metrics"]:
            lines.append(f"validation {format_metrics(result['metrics'])}")
    if tables := info.get("table_rows"):
        lines.append(f"rows of tables: {', '.join(f'{name} {n:,}' for name, n in tables.items())}")
    lines.append(f"checkpoints at steps: {', '.join(map(str, info['checkpoints'])) or 'none'}")
    for kind in "servers", "relays", "workers":
        lines += [
            f"{each.get('name', kind[:-1])}: pid {each['pid']} on {each.get('host', each['node'])}"
            for each in info.get(kind, [])
        ]
    for each in info.get("recoveries", []):
        costs = [f"{each['steps_lost']:,} steps lost"]
        if each["seconds"] is not None:
            costs.append(f"next step after {each['seconds']:.2f} {unit}")
        if each["steps_lost"] and each["seconds_to_regain"] is not None:
            costs.append(f"regained after {each['seconds_to_regain']:.1f} {unit}")
        lines.append(f"{each['time']} {each['cause']} at step {each['step']:,}: {', '.join(costs)}")
    return lines
