"""Gives the caller's pyplot a copy of each figure that a call leaves open, for its `savefig`, `show` or notebook.

A warm worker keeps the figure too, and replaces the caller's copy after each call that changes it. The figure and its
copies have an attribute `_coexist`, with these fields:

    token           identifies them
    is_changed      whether it has changed since it was last sent
    is_rendered     whether it has been saved or shown, and so has probably served its purpose
    sent_outline    its `_outline` when it was last sent
"""

import contextvars
import functools
import importlib.util
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from coexist.adapter import LibraryAdapter, caller, relay, warn_of_isolation

_PYPLOT = "matplotlib.pyplot"
_ADVICE = "Make the figure in the function and return it, or save or show it there."


#: The figures that this worker has made.
_figures: weakref.WeakSet[Any] = weakref.WeakSet()


class Pyplot(LibraryAdapter):
    """The adapter of Matplotlib's pyplot."""

    oldest_version = "3.6"

    def prepare_worker(self) -> None:
        """Follow the figures that pyplot makes."""
        pyplot: Any = sys.modules[_PYPLOT]
        pyplot.figure = _following(pyplot.figure, uses_current=False)
        pyplot.gcf = _following(pyplot.gcf, uses_current=True)

    def fingerprint(self, value: Any) -> object:
        """Summarise what is drawn on a figure, or on that of these axes."""
        pyplot = sys.modules[_PYPLOT]
        if isinstance(value, pyplot.Axes):
            value = value.figure
        return _outline(value) if isinstance(value, pyplot.Figure) else None

    def reduce(self, value: Any) -> Any:
        """Record that a figure is being sent. One that is returned joins the caller's pyplot by its own pickle."""
        if _figures and isinstance(value, sys.modules[_PYPLOT].Figure) and value in _figures:
            value._coexist.is_changed = False
            value._coexist.sent_outline = _outline(value)
        return NotImplemented


def _open_figures() -> list[Any]:
    """Return pyplot's figures, of which the last is the current one."""
    if _PYPLOT not in sys.modules:
        return []
    return [manager.canvas.figure for manager in sys.modules["matplotlib._pylab_helpers"].Gcf.get_all_fig_managers()]


def _outline(figure: Any) -> list[Any]:
    """Return a summary that changes when something is added to the figure, and is empty once that is cleared."""
    axes = [(len(each.get_children()), each.get_title(), each.get_xlabel(), each.get_ylabel()) for each in figure.axes]
    return [*axes, *map(str, figure.texts)]


# In a worker


def _following(function: Callable[..., Any], *, uses_current: bool) -> Any:
    """Wrap a function of pyplot's that returns a figure, which it may have to make."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not caller.is_reachable() or relay.is_repeated_import():
            return function(*args, **kwargs)
        _catch_up(uses_current)
        earlier = _open_figures()
        figure = function(*args, **kwargs)
        if figure not in earlier and figure not in _figures:
            _follow(figure)
        return figure

    return call


def _follow(figure: Any) -> None:
    # Of a standard class, since the user's own pickle of the figure holds it too.
    status = figure._coexist = types.SimpleNamespace(token=os.urandom(12), is_rendered=False, sent_outline=None)
    redraw = figure.stale_callback

    def on_change(changed: Any, is_stale: bool) -> None:
        status.is_changed = True
        relay.after_call(_send_changed)
        if redraw:
            redraw(changed, is_stale)

    figure.stale_callback = on_change
    figure.canvas.mpl_connect("draw_event", lambda _: setattr(status, "is_rendered", True))
    _figures.add(figure)
    on_change(figure, False)


def _catch_up(uses_current: bool) -> None:
    """At a call's first use of pyplot, close or clear the figures whose copies the caller has closed or cleared."""
    unread = relay.ask_once(_describe_figures)
    if not unread:
        return
    outlines, current_token, has_more = unread.pop()
    for figure in _open_figures():
        if figure not in _figures or figure._coexist.sent_outline is None:
            continue
        token, sent = figure._coexist.token, figure._coexist.sent_outline
        if token not in outlines:
            sys.modules[_PYPLOT].close(figure)
        elif sent and not outlines[token]:
            figure.clear()
        elif token == current_token:
            has_more = outlines[token] != sent
    if uses_current and has_more and all(each in _figures for each in _open_figures()):
        message = "The function uses pyplot's current figure, but what the script has drawn on that is not there."
        warn_of_isolation("current figure", f"{message} {_ADVICE}")


def _send_changed() -> None:
    for figure in _open_figures():
        if figure not in _figures or not figure._coexist.is_changed:
            continue
        status = figure._coexist
        status.is_changed = False
        try:
            if caller.ask(_wants_figure, status.is_rendered, sys.modules["matplotlib"].__version__):
                caller.ask(_receive, figure)
        except Exception as error:
            status.sent_outline = None
            if not status.is_rendered:
                reason = str(error).partition("\n")[0]
                message = f"The function left a figure open, which the script's pyplot does not get. {reason}"
                warn_of_isolation("open figure", f"{message} {_ADVICE}")


# In the caller


def _describe_figures() -> list[tuple[Any, ...]]:
    """Return, as the one item of a list, the outline of each copy, and the current figure's token and state."""
    figures = _open_figures()
    outlines = {each._coexist.token: _outline(each) for each in figures if hasattr(each, "_coexist")}
    status = getattr(figures[-1], "_coexist", None) if figures else None
    if status is None:
        return [(outlines, None, bool(figures))]
    return [(outlines, status.token, bool(outlines[status.token]) and not status.is_rendered)]


def _wants_figure(is_rendered: bool, version: str) -> bool:
    """Return whether the script may use the figure, or raise the reason why it cannot have that."""
    if _PYPLOT not in sys.modules and ((is_rendered and not _shell()) or not importlib.util.find_spec("matplotlib")):
        return False
    pyplot = importlib.import_module(_PYPLOT)
    if sys.modules["matplotlib"].__version__ != version:
        raise RuntimeError("The worker has another version of Matplotlib.")
    has_windows = pyplot._get_backend_mod().FigureCanvas.required_interactive_framework
    if has_windows and threading.current_thread() is not threading.main_thread():
        raise RuntimeError("Its window can be opened only by a call that the main thread makes to a `Worker`.")
    return True


def _receive(figure: Any) -> None:
    """Close the earlier copies of a figure, which has joined pyplot as it was unpickled."""
    pyplot = sys.modules[_PYPLOT]
    for other in _open_figures():
        if other is not figure and hasattr(other, "_coexist") and other._coexist.token == figure._coexist.token:
            pyplot.close(other)
    if _has_cell_ended():  # Or the figure would appear under whichever cell ends next.
        sys.modules["IPython.display"].display(figure)
        pyplot.close(figure)


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _has_cell_ended() -> bool:
    """Return whether the call was submitted by a notebook's cell that no longer runs."""
    shell = _shell()
    if not hasattr(shell, "get_parent"):
        return False
    return shell.displayhook.exec_result is None or shell.get_parent() != contextvars.Context().run(shell.get_parent)
