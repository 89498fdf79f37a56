# A receptor and its kinase, as a PEtab problem
# The measurements are simulated, at the nominal values.
format_version: 1
parameter_file: signalling_parameters.tsv
problems:
  - sbml_files: [signalling.xml]
    condition_files: [signalling_conditions.tsv]
    observable_files: [signalling_observables.tsv]
    measurement_files: [signalling_measurements.tsv]
