"""`tokendyno doctor` shows what this machine has, and how to get what it lacks."""


def doctor() -> None:
    """Show which GPUs and engines are found, and how to get the rest.

    It also measures how much load this machine's client can offer.
    """
    import asyncio

    from harness.doctor import checkup
    from reports.render.terminal import show
    from reports.views.doctor import doctor_document

    show(doctor_document(asyncio.run(checkup())))
