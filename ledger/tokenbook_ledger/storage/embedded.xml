<!-- Server settings of the embedded engine. With its default timers, an idle process uses about 1% of a core. -->
<clickhouse>
  <memory_worker_period_ms>1000</memory_worker_period_ms>
  <!-- Each table has the timers below. An insert schedules its merge at once, whatever their values. -->
  <background_processing_pool_thread_sleep_seconds_if_nothing_to_do>10</background_processing_pool_thread_sleep_seconds_if_nothing_to_do>
  <background_processing_pool_task_sleep_seconds_when_no_work_multiplier>2</background_processing_pool_task_sleep_seconds_when_no_work_multiplier>
  <background_streaming_processing_pool_thread_sleep_seconds_if_nothing_to_do>600</background_streaming_processing_pool_thread_sleep_seconds_if_nothing_to_do>
  <background_streaming_processing_pool_task_sleep_seconds_when_no_work_multiplier>4</background_streaming_processing_pool_task_sleep_seconds_when_no_work_multiplier>
  <!-- A mutation queues a task for each part. If the queue is full, the other parts wait for the timers above. -->
  <background_merges_mutations_concurrency_ratio>32</background_merges_mutations_concurrency_ratio>
  <merge_tree>
    <cleanup_delay_period>120</cleanup_delay_period>
    <merge_tree_clear_old_parts_interval_seconds>30</merge_tree_clear_old_parts_interval_seconds>
    <!-- If a full disk truncates a merged part, its source parts must still exist. See merge_guard.py. -->
    <old_parts_lifetime>30</old_parts_lifetime>
  </merge_tree>
</clickhouse>
