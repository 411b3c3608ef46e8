"""The bar chart in the documentation."""

LABELS = {
    "ordoq": "Ordoq",
    "bare_pool": "ThreadPoolExecutor",
    "careful_pool": "ThreadPoolExecutor, careful",
    "huey": "huey (memory)",
    "dramatiq": "dramatiq (stub)",
    "apscheduler": "APScheduler",
    "tasks_local": "django-tasks-local",
}


def draw_chart(rates):
    rows = []
    for row, (name, rate) in enumerate(sorted(rates.items(), key=lambda item: -item[1])):
        y, width = 44 + row * 28, 380 * rate / max(rates.values())
        colour = "#0c6b4d" if name == "ordoq" else "#aab4b0"
        rows.append(
            f'<text x="200" y="{y + 14}" text-anchor="end">{LABELS[name]}</text>'
            f'<rect x="208" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>'
            f'<text x="{214 + width:.0f}" y="{y + 14}">{rate / 1000:.0f}k</text>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{56 + 28 * len(rows)}" '
        'font-family="sans-serif" font-size="13" fill="#222">\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n'
        '<text x="16" y="26" font-weight="bold">No-op jobs a second, four workers</text>\n'
        + "\n".join(rows)
        + "\n</svg>\n"
    )
