import asyncio
from unittest.mock import patch

from kvrelay.frontend.loop_calls import call_in_loop, one_wakeup


def test_calls_are_made_in_order_after_one_wakeup_even_if_one_fails():
    loop, made, errors = asyncio.new_event_loop(), [], []
    loop.set_exception_handler(lambda _, context: errors.append(type(context["exception"])))
    with patch.object(loop, "call_soon_threadsafe", wraps=loop.call_soon_threadsafe) as wake, one_wakeup():
        for divisor in (1, 0, 2):
            call_in_loop(loop, lambda divisor: made.append(2 // divisor), divisor)
    call_in_loop(loop, loop.stop)
    loop.run_forever()
    loop.close()
    call_in_loop(loop, made.append, "too late")
    assert (wake.call_count, made, errors) == (1, [2, 1], [ZeroDivisionError])
