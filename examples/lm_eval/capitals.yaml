# A small task for lm-evaluation-harness, with one part for each kind of request that it makes.
# docs/openai.md has the commands. Run them from the repository's root.
group: capitals
task:
  - task: capitals_choice
    <<: &data
      dataset_path: json
      dataset_kwargs: {data_files: {test: examples/lm_eval/capitals.jsonl}}
      test_split: test
    output_type: multiple_choice
    doc_to_text: "The capital of {{country}} is"
    doc_to_choice: cities
    doc_to_target: "{{cities.index(capital)}}"
    metric_list: [{metric: acc}, {metric: acc_norm}]

  - task: capitals_generate
    <<: *data
    output_type: generate_until
    doc_to_text: "Spain: Madrid\nKenya: Nairobi\n{{country}}:"
    doc_to_target: "{{capital}}"
    generation_kwargs: {until: ["\n"], max_gen_toks: 8, do_sample: false}
    metric_list: [{metric: exact_match, regexes_to_ignore: ["^ "]}]

  - task: capitals_perplexity
    <<: *data
    output_type: loglikelihood_rolling
    doc_to_text: ""
    doc_to_target: "Among {{cities | join(', ')}}, the capital of {{country}} is {{capital}}."
    metric_list: [{metric: word_perplexity}, {metric: bits_per_byte}]
