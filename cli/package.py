"""Write a plan with only what running it needs."""

from pathlib import Path

from precast.cli import arguments, display


def command(plan: arguments.Plan, output: arguments.OutputFolder, as_json: arguments.Json = False) -> None:
    from precast.compiler.plan.package import package_plan

    package_plan(Path(plan), output)
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    if as_json:
        display.print_json({"package": str(output), "bytes": size})
    else:
        print(f"{output} ({display.size(size)}). There, run:")
        print("  pip install -r requirements.txt\n  python -m precast serve plan")
        print("For a Ray cluster, see serve.yaml, and for Kubernetes rayservice.yaml.")
