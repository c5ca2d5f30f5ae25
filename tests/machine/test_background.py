import threading

from tqdm import tqdm

from benchlib.machine import background


def test_the_monitor_of_a_progress_bar_is_no_helper_but_another_thread_is():
    stop = threading.Event()
    worker = threading.Thread(target=stop.wait)
    worker.start()
    with tqdm(total=1) as bar:
        threads = {thread for _, thread in background.running_helpers()}
        assert worker.native_id in threads and bar.monitor.native_id not in threads
    bar.monitor.exit()
    stop.set()
    worker.join()
