// An export takes the filters as they stand in their fields, also before the list has caught up.
document.addEventListener("formdata", (event) => {
  if (event.target.id !== "trail-export") return;
  for (const [name, value] of new FormData(document.getElementById("trail-filters"))) {
    event.formData.set(name, value);
  }
});
