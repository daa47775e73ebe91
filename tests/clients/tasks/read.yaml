task: tokenbus_read
dataset_path: json
dataset_kwargs:
  data_files:
    test: passages.jsonl
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list:
  - metric: word_perplexity
  - metric: bits_per_byte
