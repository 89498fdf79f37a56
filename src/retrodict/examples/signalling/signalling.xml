<?xml version="1.0" encoding="UTF-8"?>
<sbml xmlns="http://www.sbml.org/sbml/level3/version2/core" level="3" version="2">
  <model id="signalling" name="A receptor and its kinase">
    <listOfCompartments>
      <compartment id="cell" spatialDimensions="3" size="1" units="litre" constant="true"/>
    </listOfCompartments>
    <listOfSpecies>
      <species id="R" compartment="cell" initialConcentration="1" substanceUnits="mole" hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
      <species id="pR" compartment="cell" initialConcentration="0" substanceUnits="mole" hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
      <species id="K" compartment="cell" initialConcentration="1" substanceUnits="mole" hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
      <species id="pK" compartment="cell" initialConcentration="0" substanceUnits="mole" hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
    </listOfSpecies>
    <listOfParameters>
      <parameter id="k_basal" value="0.02" constant="true"/>
      <parameter id="k_ligand" value="0.8" constant="true"/>
      <parameter id="k_off" value="0.3" constant="true"/>
      <parameter id="k_kinase" value="1.5" constant="true"/>
      <parameter id="k_phosphatase" value="0.4" constant="true"/>
      <parameter id="ligand" value="0" constant="true"/>
    </listOfParameters>
    <listOfReactions>
      <reaction id="activation" reversible="false">
        <listOfReactants>
          <speciesReference species="R" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <listOfProducts>
          <speciesReference species="pR" stoichiometry="1" constant="true"/>
        </listOfProducts>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply>
              <times/>
              <ci> cell </ci>
              <apply>
                <plus/>
                <ci> k_basal </ci>
                <apply>
                  <times/>
                  <ci> k_ligand </ci>
                  <ci> ligand </ci>
                </apply>
              </apply>
              <ci> R </ci>
            </apply>
          </math>
        </kineticLaw>
      </reaction>
      <reaction id="deactivation" reversible="false">
        <listOfReactants>
          <speciesReference species="pR" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <listOfProducts>
          <speciesReference species="R" stoichiometry="1" constant="true"/>
        </listOfProducts>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply>
              <times/>
              <ci> cell </ci>
              <ci> k_off </ci>
              <ci> pR </ci>
            </apply>
          </math>
        </kineticLaw>
      </reaction>
      <reaction id="phosphorylation" reversible="false">
        <listOfReactants>
          <speciesReference species="K" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <listOfProducts>
          <speciesReference species="pK" stoichiometry="1" constant="true"/>
        </listOfProducts>
        <listOfModifiers>
          <modifierSpeciesReference species="pR"/>
        </listOfModifiers>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply>
              <times/>
              <ci> cell </ci>
              <ci> k_kinase </ci>
              <ci> pR </ci>
              <ci> K </ci>
            </apply>
          </math>
        </kineticLaw>
      </reaction>
      <reaction id="dephosphorylation" reversible="false">
        <listOfReactants>
          <speciesReference species="pK" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <listOfProducts>
          <speciesReference species="K" stoichiometry="1" constant="true"/>
        </listOfProducts>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply>
              <times/>
              <ci> cell </ci>
              <ci> k_phosphatase </ci>
              <ci> pK </ci>
            </apply>
          </math>
        </kineticLaw>
      </reaction>
    </listOfReactions>
  </model>
</sbml>
