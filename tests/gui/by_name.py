"""Runs a method on one image, as a person does."""


def by_name(user):
    """Goes to the methods for the photo that was dropped, or for the image in the inspector."""
    user.settle()
    if user.inspector.isVisible():
        user.click(user.inspector.ask)
    screen = user.window.ask.screen
    user.wait(screen.methods.isVisible)
    user.click(screen.methods)
    panel = screen.by_name
    user.wait(lambda: panel.shown)
    user.settle()
    return panel


def try_method(user, panel, step, title):
    next(a for a in panel.buttons[step].menu().actions() if a.text() == title).trigger()
    user.settle()
